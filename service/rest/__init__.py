"""The REST interface. `app` puts it together; `gate` admits requests; the rest are routes."""
