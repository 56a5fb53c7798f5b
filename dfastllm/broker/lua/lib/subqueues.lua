-- Who goes next within a priority.
--
-- Every entry stays in its priority's stream, where a scaler counts it. Workers sort the ids into
-- sub-queues, which are served in round-robin order: one for each job, and one, with no name, for
-- single requests. What not every worker can take is deferred to one whose name says who can:
--
--   JOB FLOOR ALONE RELEASES
--
-- It needs a token budget above FLOOR, a release that is not among RELEASES and, if ALONE is 1, a
-- worker with nothing else to run. An id whose entry has ended is dropped when its turn comes.
local keys = require('keys')

local PAGE = 64  -- sub-queues of one priority, that one call looks at

local function first_page(priority)
  return call('ZRANGE', keys.round_robin(priority), '0', tostring(PAGE - 1))
end

local function parse(name)
  local job, floor, alone, unread_by = string.match(name, '^(%S*) (%d+) (%d) (%S*)$')
  if not job then return {name = name, job = name, floor = 0, unread_by = ''} end
  return {name = name, job = job, floor = tonumber(floor), alone = alone == '1', unread_by = unread_by}
end

local function name_for(job, floor, alone, unread_by)
  if floor == 0 and not alone and unread_by == '' then return job end
  return string.format('%s %d %d %s', job, floor, alone and 1 or 0, unread_by)
end

local last_place = clock[1] * 1000000 + clock[2]
local function next_place()
  last_place = last_place + 1
  return string.format('%d', last_place)
end

local function send_to_back(priority, name) call('ZADD', keys.round_robin(priority), next_place(), name) end

local function join(priority, name, entries, push)
  call(push or 'RPUSH', keys.subqueue(priority, name), unpack(entries))
  call('ZADD', keys.round_robin(priority), 'NX', parse(name).alone and '0' or next_place(), name)
end

local function drop(priority, name)
  call('UNLINK', keys.subqueue(priority, name))
  call('ZREM', keys.round_robin(priority), name)
end

local function drop_for_job(job)
  local lists = {}
  for priority = 0, 9 do lists[priority + 1] = keys.subqueue(priority, job) end
  call('UNLINK', unpack(lists))
end

-- For a priority that has no entry left. Its stream is sorted from the start next time. A lease
-- outlives an entry that was deleted by hand, and then the priority must still be looked at.
local function clear(priority)
  for _, name in ipairs(call('ZRANGE', keys.round_robin(priority), '0', '-1')) do drop(priority, name) end
  if call('EXISTS', keys.leases(priority)) == 1 then return call('HSET', keys.queue, 'indexed:' .. priority, '0-0') end
  call('HDEL', keys.queue, 'indexed:' .. priority)
end

-- Whether workers have begun this priority's sub-queues, and every entry is in one.
local function is_indexed(priority)
  local last = call('HGET', keys.queue, 'indexed:' .. priority)
  return last and #call('XRANGE', keys.requests(priority), '(' .. last, '+', 'COUNT', '1') == 0
end

-- Sort new entries into sub-queues, from a page that has been read on. Returns whether some are left.
local function index_entries(priority, found, page)
  local MAX_ENTRIES, MAX_BYTES = 1000, 2 * 1024 * 1024
  local entries, names, last, count, bytes, is_behind = {}, {}, nil, 0, 0, nil
  repeat
    for _, entry in ipairs(found) do
      local fields, name = entry[2], ''
      for i = 2, #fields, 2 do
        bytes = bytes + #fields[i]
        if fields[i - 1] == 'job' then name = fields[i] end
      end
      if name ~= '' and not entries[name] and not require('requests').is_name(name) then name = '' end
      if not entries[name] then entries[name], names[#names + 1] = {}, name end
      entries[name][#entries[name] + 1], last = entry[1], entry[1]
    end
    count, is_behind = count + #found, #found == page
    page = bytes < 4096 * count and 64 or 4
    found = is_behind and count < MAX_ENTRIES and bytes < MAX_BYTES
      and call('XRANGE', keys.requests(priority), '(' .. last, '+', 'COUNT', page)
  until not found
  for _, name in ipairs(names) do join(priority, name, entries[name]) end
  call('HSET', keys.queue, 'indexed:' .. priority, last)
  return is_behind
end

-- Returns the priorities in a range that have entries or leases, and whether some of their entries
-- are left for another call to sort into sub-queues. Two commands look at all of them.
local function index_all(first, last)
  local fields = {'indexed:0', 'indexed:1', 'indexed:2', 'indexed:3', 'indexed:4',
    'indexed:5', 'indexed:6', 'indexed:7', 'indexed:8', 'indexed:9'}
  local indexed, count = call('HMGET', keys.queue, unpack(fields, first + 1, last + 1)), last - first + 1
  local streams, unsorted = {}, {}
  for i = 1, count do streams[i] = keys.requests(string.char(47 + first + i)) end
  for i = 1, count do streams[count + i] = indexed[i] or '0-0' end
  for _, found in ipairs(call('XREAD', 'COUNT', '4', 'STREAMS', unpack(streams)) or {}) do
    unsorted[found[1]] = found[2]
  end
  local busy, is_behind = {}, false
  for i = 1, count do
    local found = unsorted[streams[i]]
    if found or indexed[i] then busy[#busy + 1] = string.char(47 + first + i) end
    if found then is_behind = index_entries(busy[#busy], found, 4) or is_behind end
  end
  return busy, is_behind
end

return {PAGE = PAGE, first_page = first_page, parse = parse, name_for = name_for, send_to_back = send_to_back,
  join = join, drop = drop, drop_for_job = drop_for_job, clear = clear, is_indexed = is_indexed,
  index_all = index_all}
