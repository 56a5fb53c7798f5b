#!lua flags=allow-oom
-- Delete a dead letter, and any record by which it counts toward a storage quota.
local entry, record = take(), take()
call('XDEL', require('keys').dead, entry)
local owner = call('HGET', record, 'owner')
if owner then
  call('DEL', record)
  require('ledger').make_due(owner, record)
end
