"""How the client speaks to the service: requests, replies, frames, callbacks and files.

Start with `calls`, where a new route is added. Both clients share all of this. It is not public.
"""
