-- The memory that is left for jobs during one call of a worker, measured when it is first needed.
--
-- Results can be far larger than their rows. So from HOLD_SHARE of maxmemory on, a job whose
-- results are is held back. What its running rows bring is taken up to REFUSE_SHARE, which is
-- below the share at which single requests are refused. Where INFO is hidden, both lines are at
-- maxmemory itself, which the worker finds out with room.lua and passes as `is_redis_full`.
local keys = require('keys')

local HOLD_SHARE, REFUSE_SHARE = 0.75, 0.82

local function add(headroom, bytes) headroom.added = headroom.added + bytes end

local function is_over(headroom, share)
  if not headroom.is_measured then
    headroom.is_measured, headroom.used, headroom.limit = true, require('memory').usage()
    for _, argument in ipairs(ARGV) do add(headroom, -#argument) end  -- soon freed
  end
  if not headroom.used then return headroom.is_redis_full end
  return headroom.limit > 0 and headroom.used + headroom.added >= share * headroom.limit
end

-- A run that has taken all its results may always go on: its waiting rows are what fills Redis.
local function is_short_for(headroom, job, share)
  if not is_over(headroom, share) then return false end
  return call('HEXISTS', keys.job(job), 'unsent') == 0 or call('XLEN', keys.results(job)) > 0
end

-- Returns false if a row's result, `growth` bytes more than it frees, would crowd out single requests.
local function admit_result(headroom, state, growth)
  if growth > 0 and is_over(headroom, HOLD_SHARE) and not require('requests').is_aborted(state) then
    call('HSET', keys.job(state.job), 'grows', '1')
    if is_short_for(headroom, state.job, REFUSE_SHARE) then return false end
  end
  add(headroom, growth)
  return true
end

local function is_tight(headroom) return is_over(headroom, HOLD_SHARE) end
local function holds_back(headroom, job) return is_short_for(headroom, job, HOLD_SHARE) end
local function is_info_hidden(headroom) return headroom.is_measured and not headroom.used end

local function new(is_redis_full)
  return {added = 0, is_redis_full = is_redis_full, add = add, admit_result = admit_result,
    is_tight = is_tight, holds_back = holds_back, is_info_hidden = is_info_hidden}
end

return {new = new}
