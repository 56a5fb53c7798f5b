#!lua flags=no-writes
-- Return the queue's load, and the descriptions of its live workers.
local backlog, roster = require('backlog'), require('roster')
return {backlog.measure(), roster.descriptions()}
