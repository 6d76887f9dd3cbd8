// What is sent for one answer, and the same as a curl command.

import { addressOf, base, hasKey } from "./server.js";
import { optional } from "./storage.js";

const LONGEST_ARGUMENT = 40_000; // characters of up to 3 bytes; Linux takes 128 KiB in one argument

/** A lane is who answers: the base model, an adapter or the blend. */
export const LANE = {
  key: "string",
  title: "string",
  hue: "string",
  adapter: optional("string"),
  recipe: optional("string"),
  blend: optional({ ids: ["string"], weights: ["number"] }),
};

/** The settings with which a question is asked. All but `system` are fields of the request. */
export const OPTIONS = {
  system: "string",
  temperature: "number",
  max_tokens: optional("number"),
  seed: optional("number"),
};

/** `input` is a list of chat messages, or a prompt. */
export function buildRequest(lane, input, { system, ...settings }) {
  const isChat = Array.isArray(input);
  const ids = lane.blend?.ids.join(",") ?? lane.adapter;
  // With no adapter at all, a server's default adapter would answer for the base model.
  const model = [base, lane.blend ? "" : (lane.adapter ?? "__base_model__")].filter(Boolean).join(":");
  return {
    path: isChat ? "v1/chat/completions" : "v1/completions",
    headers: { "Content-Type": "application/json", ...(ids && { "x-adapter-id": percentEncoded(ids) }) },
    body: {
      ...(model && { model }),
      ...(lane.blend && { merged_adapters: lane.blend }),
      [isChat ? "messages" : "prompt"]: input,
      ...settings,
      stream: true,
    },
  };
}

export function asCurl({ path, headers, body }) {
  // JSON leaves these control characters as they are, and a terminal would act on them.
  const json = JSON.stringify(body).replace(/[\x7f-\x9f]/g, (c) => `\\u00${c.charCodeAt(0).toString(16)}`);
  return [
    `curl -N ${quoted(addressOf(path))}`,
    ...Object.entries(headers).map(([name, value]) => `-H ${quoted(`${name}: ${value}`)}`),
    ...(hasKey() ? ['-H "Authorization: Bearer ${API_KEY:?set it to your API key}"'] : []),
    json.length <= LONGEST_ARGUMENT ? `-d ${quoted(json)}` : `-d @- <<'JSON'\n${json}\nJSON\n`,
  ].join(" \\\n  ");
}

const quoted = (word) => `'${word.replaceAll("'", "'\\''")}'`;

/** As the server and the Python client write it, so that a load balancer hashes all of them alike. */
const percentEncoded = (text) => text.toWellFormed().replace(/[^!-$&-~]+/g, encodeURIComponent);
