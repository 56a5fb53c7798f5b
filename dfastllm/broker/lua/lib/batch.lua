-- Gathers the arguments of like writes, which cost Redis far less as one command.

local function add(self, name, key, first, second)
  local by_key = self.by_name[name] or {}
  local command = by_key[key]
  if not command or #command > 2000 then
    command = key == '' and {name} or {name, key}
    self.by_name[name], by_key[key], self.commands[#self.commands + 1] = by_key, command, command
  end
  command[#command + 1] = first
  if second then command[#command + 1] = second end
end

local function run(self)
  if #self.commands == 0 then return end
  for _, command in ipairs(self.commands) do call(unpack(command)) end
  self.commands, self.by_name = {}, {}
end

local function new() return {commands = {}, by_name = {}, add = add, run = run} end

return {new = new}
