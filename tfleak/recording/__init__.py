"""The file format between capture and analysis. Standard library only, Python 3.7 and later."""
