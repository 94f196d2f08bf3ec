"""The execution layer on the nodes of a Ray cluster. Ray is the extra `ray`.

On each node:
host       the actor: that node's rungs, registry and reapers, and its answers to the front
news       what it tells and asks the front besides

In the front process, which is the service itself:
rungs      all the nodes' rungs as one ladder, which is what the rest of the service sees
members    Ray's nodes, each with its actor. This alone imports Ray.
node       one actor: calls to it, and its news
mirror     the nodes' parents, in a registry
spread     one rung on many nodes: place.rq, load, and moving on from a node that fails
resident   a workspace on a node

On both sides:
wire       what passes between the two
cargo      snapshots' files and package layers, which a node fetches when it first needs them

This file imports none of them.
"""
