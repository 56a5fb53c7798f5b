#!lua flags=no-writes
-- Return the descriptions of the live workers, and that of the last one heard from.
local keys, roster = require('keys'), require('roster')
return {roster.descriptions(), call('HGET', keys.queue, 'worker')}
