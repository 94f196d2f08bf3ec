"""What the tests share. `conftest.py` has the fixtures that are made from it."""
