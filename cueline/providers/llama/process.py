"""The child process that runs llama.cpp. It is separate because loading a model holds the GIL for seconds.

It reads the arguments of `start_server` as one JSON line from stdin, and prints the server's URL or an error
message. It exits when stdin is closed, which also happens when the parent process dies.
"""

import json
import os
import sys
from typing import Any

_PROMPT_CACHE_MIB = 1024


def start_server(
    *,
    host: str,
    api_key: str,
    model_path: str,
    chat_template: str,
    context_tokens: int,
    slot_count: int,
    thread_count: int,
) -> Any:
    """Load the model and serve it on a free port, with `slot_count` concurrent requests at most."""
    import xllamacpp

    params = xllamacpp.CommonParams()
    params.model.path = model_path
    params.chat_template = chat_template
    params.prefill_assistant = False
    params.n_ctx = context_tokens * slot_count
    params.n_parallel = slot_count
    params.cache_ram_mib = _PROMPT_CACHE_MIB
    params.cpuparams.n_threads = thread_count
    params.cpuparams_batch.n_threads = thread_count
    params.hostnames = [host]
    params.port = 0
    params.api_keys = [api_key]
    params.ui = False
    params.verbosity = -1
    return xllamacpp.Server(params)


def main() -> None:
    """Run the server until stdin is closed."""
    try:
        server = start_server(**json.loads(sys.stdin.readline()))
    except RuntimeError:
        print("the file is not a complete, supported GGUF model, or memory is insufficient", flush=True)
    except Exception as error:
        print(error, flush=True)
    else:
        print(server.listening_address, flush=True)
        sys.stdin.read()
    os._exit(0)  # A normal exit would wait for requests in progress.


if __name__ == "__main__":
    main()
