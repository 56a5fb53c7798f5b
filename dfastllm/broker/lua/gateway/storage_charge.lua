#!lua
-- Count a record as `bytes` against its owner's storage quota, and reserve room for its answers.
-- With no allow-oom, this refuses an upload at maxmemory even where INFO is hidden.
-- Returns {'ok' or 'full', the bytes of the owner's other records, and those that they reserve},
-- or {'again'} if more of them may be gone.
local ledger = require('ledger')

local used_ledger, reserved_ledger = ledger.of(take())
local key, bytes, reserved, overhead = take(), take_number(), take_number(), take_number()
local quota, may_refuse = take_number(), take() == '1'

local others, has_more_used = ledger.settle(used_ledger, key, overhead)
local others_reserved, has_more_reserved = ledger.settle(reserved_ledger, key)
-- Only a record that wants a reservation has to respect those of the others.
if quota and others + bytes + (reserved > 0 and others_reserved or 0) > quota then
  if has_more_used or has_more_reserved then return {'again'} end
  if may_refuse then return {'full', others, others_reserved} end
end
ledger.charge(used_ledger, key, bytes)
ledger.charge(reserved_ledger, key, reserved)
return {'ok', others, others_reserved}
