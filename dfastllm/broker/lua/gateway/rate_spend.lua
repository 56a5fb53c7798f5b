#!lua flags=allow-oom
-- Spend one call of an allowance that holds `limit` and refills evenly over a minute. Repeated, it
-- spends another, which errs on the safe side. Returns {calls left, ms to wait if refused}.
local key, limit = take(), take_number()
local MINUTE_US = 60e6

local now_us, cost_us = clock[1] * 1e6 + clock[2], math.floor(MINUTE_US / limit)
-- No debt is over a minute, unless the clock has gone back.
local owed_us = math.min(math.max(0, tonumber(call('GET', key) or 0) - now_us), MINUTE_US)
local wait_us = owed_us + cost_us - MINUTE_US
local debt_us = wait_us > 0 and owed_us or owed_us + cost_us
call('SET', key, string.format('%.0f', now_us + debt_us), 'PX', math.ceil(debt_us / 1000))
if wait_us > 0 then return {0, math.ceil(wait_us / 1000)} end
return {math.floor((MINUTE_US - debt_us) / cost_us), 0}
