# The tests of the adapter cache.
