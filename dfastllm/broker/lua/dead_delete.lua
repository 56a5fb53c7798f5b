#!lua flags=allow-oom
-- Delete a dead letter.
call('XDEL', dead_key, take())
