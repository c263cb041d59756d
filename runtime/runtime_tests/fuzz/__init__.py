"""Gives damaged input to each parser that we wrote, which must return a result or a refusal, and not crash or hang.

The default run is short, and has the same examples each time. For a long one with others:

    FUZZ_SCALE=100 FUZZ_SEED=1 .venv/bin/pytest --timeout=0 runtime/runtime_tests/fuzz

A test lists each kind of failure with its shortest example. Fix the whole kind, and keep the example in test_finds.py.
"""
