"""What the service and the rungs need to know about this host, and what they leave on it.

It covers cores and memory, the guests' interpreter, scratch space and leftover processes. This
package imports neither `agent` nor any rung.
"""
