#!lua
-- Make the record that stands for a dead letter, for as long as that is kept.
local key, owner, expires_at = take(), take(), take()
call('HSET', key, 'owner', owner)
call('PEXPIREAT', key, expires_at)
