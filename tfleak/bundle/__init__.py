"""Redacts recordings so that they can be shared, and writes and reads a bundle's zip.

redaction          `Redactor`, the way in, with a method for each kind of user text
anonymiser         the stricter `Redactor` for --no-source
fields             says which of those methods redacts each field of each event
arguments          redacts command lines
source_lines       redacts source code
excerpts           adds a few redacted lines around each finding, for report.html
identity           hides user names, host names and folders
secret_detection   finds secrets in names and in code
harmless           decides whether a value may stay, by the words in `vocabulary`
packing            thins and drops streams until they fit in a bundle
manifest           writes the bundle's README and manifest
archive            writes the zip, and opens one as untrusted input
"""
