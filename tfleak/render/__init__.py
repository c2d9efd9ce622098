"""Renders a Report in each output format. Text from the user's job is escaped in all of them."""
