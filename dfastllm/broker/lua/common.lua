-- Put before every script. It holds what is fixed for one call: the queue's prefix, which is
-- KEYS[1], the time and the arguments. The rest is in the modules of lib/, where keys.lua lists
-- every key. A module returns a table, and takes the state that it works on as arguments.
--
-- Redis keeps nothing between calls, so a module is run again in each call that requires it. What
-- only some calls need is therefore required where it is used.
--
-- A request has a TTL only once it has ended, and a job only while it has no pending row. A failing
-- script is not undone, so each checks before it writes, and deletes the request's entry last.
-- Payloads are never decoded here.
--
-- A command costs Redis about as much as the Lua around it, so rows are read and written many to a
-- command. A table that is made for each row names its fields at once, since growing one is slow.

local prefix = KEYS[1]
local call = redis.call

-- The version of the keys' layout. Raise it only for a change that older scripts would misread.
local LAYOUT = 1
local stored_layout = call('HGET', prefix .. 'queue', 'layout')
if stored_layout and tonumber(stored_layout) > LAYOUT then
  return redis.error_reply('LAYOUT a later release has changed this queue to layout ' .. stored_layout
    .. ', and this one knows only up to ' .. LAYOUT .. ': upgrade dfastllm')
end
local function record_layout()
  if not stored_layout then call('HSET', prefix .. 'queue', 'layout', LAYOUT) end
end

local clock = call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local now_text = string.format('%d', now)  -- Redis is slow to turn a number into an argument

local num_taken = 0
local function take()
  num_taken = num_taken + 1
  return ARGV[num_taken]
end
local function take_number() return tonumber(take()) end
local function has_more() return num_taken < #ARGV end

local function as_table(flat)
  local fields = {}
  for i = 1, #flat, 2 do fields[flat[i]] = flat[i + 1] end
  return fields
end

local function put(flat, name, value)
  if value then
    flat[#flat + 1] = name
    flat[#flat + 1] = value
  end
end

-- scripts.py fills `modules` with a function for each, which its table replaces once it has run.
local modules
local function require(name)
  local module = modules[name]
  if type(module) == 'function' then
    module = module()
    modules[name] = module
  end
  return module
end
