"""The web console: static files, which `rest/console.py` serves as they are. Data only."""
