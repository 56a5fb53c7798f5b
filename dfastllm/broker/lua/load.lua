#!lua flags=no-writes
-- Return the queue's load.
local backlog = require('backlog')
return backlog.measure()
