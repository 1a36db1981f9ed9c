# The tests of applying adapters.
