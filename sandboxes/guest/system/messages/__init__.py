"""Every message that the service and the agent's processes exchange, one module for each pair.

A frame is one message and a blob of bytes (`frames`). One run, with optional frames in brackets:

    service                     warden                      child
       |                          |-- fork --> parent ~~~~~~> |    forked ahead of the request
       |                          |-- enter, [touch] -------> |
       | <-- ready ---------------| <-- hello ----------------|
       |-- [file] [stdin] run --> |                           |
       | <-- start ---------------|-- run ------------------> |    never sent again after `start`
       | <-- [stdout] [stderr] ---| <-- (pipes) --------------|
       | <-- [output] ------------| <-- [var] [output] -------|
       |                          | <-- ended, exit ----------|
       | <-- [file] --------------|-- [describe] -----------> |
       | <-- [var] result --------| <-- [described, rested] --|

A warm-up sends `warm` in place of `run`, and ends in `warmed`. A workspace begins with `open`.

The agent imports this package only under TYPE_CHECKING, so it costs a child nothing. The service
checks what a warden sends against it (`agent.validation`). A child runs a caller's code and can
send anything, so a warden checks each field that it takes from one.
"""

from .answers import FromWarden
from .callbacks import CallbackMessage
from .child import FromChild, ToChild
from .file_log import LogPartFrame, ToFileLog
from .orders import LaunchFrame, NewCellFrame, ToWarden
from .sessions import SessionMessage
from .vm import VmMessage
from .wasm import WasmMessage

AnyMessage = (
    LaunchFrame
    | NewCellFrame
    | ToWarden
    | FromWarden
    | ToChild
    | FromChild
    | SessionMessage
    | ToFileLog
    | LogPartFrame
    | CallbackMessage
    | WasmMessage
    | VmMessage
)
