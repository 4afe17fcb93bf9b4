-- Replaces each of KEYS whose value is absent or starts with the expected head.
-- ARGV[1] is the type to write, "string" or "hash". Three arguments follow for
-- each key: the expected head, the new value, and its lifetime in milliseconds.
-- Returns the positions of the keys that were left alone.
local call, try = redis.call, redis.pcall
local plain, wrote, refused = ARGV[1] == 'string', false, {}

for i = 1, #KEYS do
  local key, value, ttl = KEYS[i], ARGV[3 * i], ARGV[3 * i + 1]
  local head = try('GETRANGE', key, '0', '24')
  if head == ARGV[3 * i - 1] or (head == '' and call('EXISTS', key) == 0) then
    if not wrote then
      -- A full server stops a script only at a first write that takes memory.
      -- This one takes none, so calls that have run can still be saved.
      call('PEXPIRE', key, ttl)
      wrote = true
    end
    if plain then
      call('SET', key, value, 'PX', ttl)
    else
      call('DEL', key)
      call('HSET', key, 'v', value)
      call('PEXPIRE', key, ttl)
    end
  else
    refused[#refused + 1] = i
  end
end
return refused
