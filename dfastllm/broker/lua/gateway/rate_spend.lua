#!lua flags=allow-oom
-- Spend one call of an allowance that holds `limit` and refills evenly over a minute. Repeated, it
-- spends another, which errs on the safe side. Returns {calls left, ms to wait if refused}.
local key, limit = take(), take_number()
local MINUTE_US = 60e6

local now_us, cost_us = clock[1] * 1e6 + clock[2], math.floor(MINUTE_US / limit)
local debt_us = math.max(0, tonumber(call('GET', key) or 0) - now_us) + cost_us
if debt_us > MINUTE_US then return {0, math.ceil((debt_us - MINUTE_US) / 1000)} end
call('SET', key, string.format('%.0f', now_us + debt_us), 'PX', math.ceil(debt_us / 1000))
return {math.floor((MINUTE_US - debt_us) / cost_us), 0}
