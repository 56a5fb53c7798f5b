-- The live workers: which of them can take a request, and waking one.
--
-- Workers that can take the same requests are of one kind, "TOKENS RELEASE FIRST LAST": a token
-- budget, a release and a range of priorities. A fleet of any size has only a few kinds.
--
-- A worker that has found nothing more urgent than priority N registers as idle in ready:KIND, with
-- the score 10 - N plus its load, which is below 1. So the idlest is woken first, and one that would
-- have to preempt is woken last. Waking strikes it off. If it leaves work behind, it wakes others.
local keys = require('keys')

local function count() return call('ZCOUNT', keys.workers, now_text, '+inf') end

local function parse_kind(name)
  local tokens, release, first, last = string.match(name, '^(%d+) (%S+) (%d) (%d)$')
  return {name = name, tokens = tonumber(tokens), release = release, first = tonumber(first), last = tonumber(last)}
end

local kinds
local function live_kinds()
  if not kinds then
    kinds = call('ZRANGE', keys.kinds, now_text, '+inf', 'BYSCORE')
    for i, name in ipairs(kinds) do kinds[i] = parse_kind(name) end
  end
  return kinds
end

-- `unread_by` lists the releases that could not read the request, each in brackets.
local function can_take(kind, priority, tokens, unread_by)
  return kind.first <= priority and priority <= kind.last and kind.tokens >= tokens
    and not string.find(unread_by, '[' .. kind.release .. ']', 1, true)
end

local function idlest_worker(priority, tokens, unread_by)
  local best, best_kind, best_score
  for _, kind in ipairs(live_kinds()) do
    local found = can_take(kind, priority, tokens, unread_by) and call('ZRANGE', keys.ready(kind.name),
      '0', '(' .. 10 - priority, 'BYSCORE', 'LIMIT', '0', '1', 'WITHSCORES')
    if found and found[1] and (not best or tonumber(found[2]) < best_score) then
      best, best_kind, best_score = found[1], kind, tonumber(found[2])
    end
  end
  return best, best_kind
end

local function wake_worker(priority, tokens, unread_by)
  for _ = 1, 8 do  -- past some that have died
    local id, kind = idlest_worker(tonumber(priority), tokens or 0, unread_by or '')
    if not id then return end
    call('ZREM', keys.ready(kind.name), id)
    if require('channels').notify(keys.worker(id) .. ':work') then return end
  end
end

local was_announced = {}

-- Call it once for each request. It wakes one worker for all that have the same needs.
local function announce_work(priority, tokens, unread_by)
  local needs = priority .. ' ' .. (tokens or '') .. (unread_by or '')
  if not was_announced[needs] then wake_worker(priority, tokens, unread_by) end
  was_announced[needs] = true
end

return {count = count, parse_kind = parse_kind, live_kinds = live_kinds, can_take = can_take,
  idlest_worker = idlest_worker, wake_worker = wake_worker, announce_work = announce_work}
