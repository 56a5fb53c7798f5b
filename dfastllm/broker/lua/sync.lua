#!lua flags=allow-oom
-- All that a worker has to say and to ask, in one call, since a call costs Redis more than a row.
-- In this order, it renews leases, announces the worker, writes, claims, and reads the queue's load.
-- Its first argument is msgpack, in which `false` stands for a part that is left out.
-- Returns {'taken', description} if the queue serves another model, and otherwise {status, live
-- workers, whether INFO is hidden, empty_below_priority, load, renewals, writes, requests,
-- draining_for_priority}. The status is 'ok', 'more' (claim again at once) or 'unregistered'
-- (nothing was claimed).
local caller, keys = require('caller'), require('keys')

local settings, announcement, renewals, writes, room, wants_load, is_redis_full = unpack((cmsgpack.unpack(take())))
local worker, headroom = caller.load(settings), require('headroom').new(is_redis_full)

-- A heartbeat leaves out young rows, whose leases may so end a little before the registration does.
local may_have_lapsed = room and room[3] > 0 and call('PTTL', keys.worker(worker.id)) < worker.lease_ms / 4
local renewed = #renewals > 0 and caller.renew_leases(worker, renewals) or {}
local rival = announcement and caller.register(worker, announcement)
if rival then return {'taken', rival} end
local written = #writes > 0 and require('writes').apply_all(worker, headroom, writes) or {}

-- After a long silence, a worker must renew all its leases first, or it would claim its own.
local status, claimed, has_more_work, empty_below_priority, draining_for_priority = 'ok', {}, false, -1, false
if may_have_lapsed or not worker.fingerprint then
  status = 'unregistered'
elseif room then
  claimed, has_more_work, empty_below_priority, draining_for_priority =
    require('claims').claim(worker, headroom, unpack(room))
  status = has_more_work and 'more' or 'ok'
end

local load = wants_load and call('GET', keys.load)
if wants_load and not load then
  load = cmsgpack.pack(require('backlog').measure())
  call('SET', keys.load, load, 'PX', '500')
end
local is_hidden = headroom:is_info_hidden() and 1 or 0
return {status, call('ZCARD', keys.workers), is_hidden, empty_below_priority, load, renewed, written, claimed,
  draining_for_priority}
