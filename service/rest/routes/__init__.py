"""The routes, a module for each subject. A route's docstring is its text in `/docs`."""
