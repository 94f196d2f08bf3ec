"""The standard library's top-level modules that do their job in the component."""

from __future__ import annotations

# Not here: what is absent, and what imports but needs a socket, a thread, a process, a signal, a
# terminal or the system's data. Also absent are those that Python 3.14 has dropped.
_WORKING = """
    __future__ _collections_abc abc annotationlib argparse array ast asyncio atexit base64 bdb
    binascii bisect builtins cProfile calendar cmath cmd code codecs codeop collections colorsys
    compileall configparser contextlib contextvars copy copyreg csv dataclasses datetime dbm decimal
    difflib dis doctest email encodings enum errno filecmp fileinput fnmatch fractions functools gc
    genericpath getopt gettext glob graphlib gzip hashlib heapq hmac html importlib inspect io
    ipaddress itertools json keyword linecache logging marshal math mimetypes netrc ntpath numbers
    opcode operator optparse os pathlib pickle pickletools pkgutil plistlib posixpath pprint pstats
    py_compile pyexpat queue quopri random re reprlib runpy sched secrets shelve shlex shutil
    sqlite3 stat statistics string stringprep struct symtable sys tarfile tempfile textwrap this
    time timeit token tokenize tomllib traceback tracemalloc types typing unicodedata unittest uuid
    warnings wave weakref xml zipfile zipimport zlib
"""
WORKING = frozenset(_WORKING.split())
