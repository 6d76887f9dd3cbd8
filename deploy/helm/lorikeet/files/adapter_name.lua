-- Sets txn.adapter to the name of a request's adapter, in the same bytes from the header as from the body.
-- HAProxy's own json_query can't: it fails on most \u escapes and on deep nesting, and reads no list of names.

local LONGEST_STRING = 16384 -- bytes: the longest id, with every character escaped
local BACKSLASH = ("\\"):byte()
local CONTROLS = { b = "\b", f = "\f", n = "\n", r = "\r", t = "\t" }

-- Where a body has names, and the list in which each is kept.
local BLEND = { ids = "blend" }
local FIELDS = {
  model = "model",
  lora_name = "model", -- of the routes that load and unload
  merged_adapters = BLEND,
  parameters = { adapter_id = "adapter", merged_adapters = BLEND },
}

local base_names = {}
for name in io.lines("base-names.txt") do
  base_names[name] = true
end

local function percent_decoded(text)
  return (text:gsub("%%(%x%x)", function(digits) return string.char(tonumber(digits, 16)) end))
end

local function unescaped(text)
  local high = 0 -- what the first half of a surrogate pair adds to the second
  return (text:gsub("\\(.)(%x?%x?%x?%x?)", function(letter, digits)
    if letter ~= "u" or digits == "" then
      return (CONTROLS[letter] or letter) .. digits
    end
    local code = tonumber(digits, 16)
    if code & 0xFC00 == 0xD800 then
      high = 0x10000 + (code & 0x3FF) * 0x400
      return ""
    end
    return utf8.char(code & 0xFC00 == 0xDC00 and high + (code & 0x3FF) or code)
  end))
end

-- nil if the body ends first.
local function closing_quote(json, at)
  repeat
    at = json:find('"', at + 1, true)
    local backslashes = 0
    while at and json:byte(at - 1 - backslashes) == BACKSLASH do
      backslashes = backslashes + 1
    end
  until backslashes % 2 == 0
  return at
end

-- One pass that leaps over prompts. Brackets are ignored, so each string of a list counts as its field's value.
local function names_in(json)
  local names = { adapter = {}, blend = {}, model = {} }
  local objects, depth = {}, 0 -- for each object that is open, its part of FIELDS
  local field = FIELDS -- the part for the next value
  local at = json:find("{", 1, true)
  while at do
    local mark = json:sub(at, at)
    if mark == "{" then
      depth = depth + 1
      objects[depth], field = field, nil
    elseif mark == "}" then
      depth, field = depth - 1, nil
    else
      local opening = at
      at = closing_quote(json, opening)
      if not at then
        break
      end
      local text = json:sub(opening + 1, math.min(at - 1, opening + LONGEST_STRING))
      if json:find("^%s*:", at + 1) then
        field = type(objects[depth]) == "table" and objects[depth][text]
      elseif type(field) == "string" and text ~= "" then
        table.insert(names[field], unescaped(text))
      end
    end
    at = json:find('["{}]', at + 1)
  end
  return names
end

local function name_in(json)
  local names = names_in(json)
  if names.blend[1] then
    return table.concat(names.blend, ",")
  end
  return names.adapter[1] or names.model[1]
end

-- SGLang's clients write "base:adapter".
local function without_base(name)
  for base in pairs(base_names) do
    if name:sub(1, #base + 1) == base .. ":" then
      return name:sub(#base + 2)
    end
  end
  return name
end

core.register_action("find_adapter", { "http-req" }, function(txn)
  local header = txn.sf:req_fhdr("x-adapter-id")
  local name = header ~= "" and percent_decoded(header) or name_in(txn.sf:req_body())
  if name and not base_names[name] then
    txn:set_var("txn.adapter", without_base(name):sub(1, LONGEST_STRING))
  end
end)
