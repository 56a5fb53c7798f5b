#!lua flags=no-writes
-- Return a page of the dead letters after a cursor.
return call('XRANGE', dead_key, '(' .. take(), '+', 'COUNT', take())
