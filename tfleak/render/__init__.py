"""From a Report to text. The user's text stays text in every format."""
