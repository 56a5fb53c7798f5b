#!lua flags=allow-oom
-- Return the secret from which API keys get their names. With none, the caller's becomes it.
local queue, salt = require('keys').queue, take()
call('HSETNX', queue, 'key_salt', salt)
return call('HGET', queue, 'key_salt')
