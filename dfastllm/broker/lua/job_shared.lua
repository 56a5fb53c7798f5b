#!lua flags=no-writes
-- Return what a job's rows share, if it is still the job that was created at the given time.
local keys = require('keys')
local created, shared = unpack(call('HMGET', keys.job(take()), 'created', 'shared'))
return created == take() and shared
