# The tests of reading adapters.
