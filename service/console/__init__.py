"""The web console: static files, which `rest/routes/console.py` serves as they are. Data only."""
