"""Loads and reads the native ledger, whose C source is in tfleak/native/.

    library.py   `Ledger` loads it, and reads each holder's account
    blocks.py    single allocations, the search of the heap, and native stacks
    library_samples.py  the libraries' lines under which blocks were allocated
    peaks.py     each device's peak, and TensorFlow's pools
    handlers.py  the calls of a server's handlers
    deferred_calls.py  the hooked calls that the ledger logs in place of calling the agent
    layouts.py   where each version of CPython keeps the fields that the ledger reads

The C code says `holder` for the number of an account, so the structures that mirror it do too. The
rest of the agent calls that number an `account_id`.
"""
