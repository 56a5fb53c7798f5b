#!lua
-- Redis refuses a script with this header at its maxmemory, which is one way to learn of that.
