"""Programs in the ontology's other languages: probing for them, compiling them and running them.

A rung knows only Python. Each step is a job whose code starts one of the language's commands.
"""
