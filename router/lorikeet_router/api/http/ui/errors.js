// Rewords the server's errors, which are written for API clients, in terms of the page's controls.

const PREFIX = /^(Input validation error|Request failed during generation|Template error): /;
const OVERFLOW = /(?:prompt (?:and answer )?may have at most|maximum context length is) (\d+) tokens/;

export function explain({ message, status }, { body }) {
  if (status === 401) return "The server needs its API key. Enter it with the API key button.";
  if (/has no (default )?chat template/.test(message)) {
    return "This model has no chat template. Choose Prompt, or start the server with --chat-template.";
  }
  const limit = message.match(OVERFLOW)?.[1];
  if (limit) return explainOverflow(Number(limit), message.includes("new tokens"), body);
  return message.replace(PREFIX, "");
}

/** `countsAnswer` says whether the limit is on prompt and answer together, or on the prompt alone. */
function explainOverflow(limit, countsAnswer, { messages, max_tokens: newTokens }) {
  if (countsAnswer && newTokens >= limit) {
    return `New tokens must be below the context length of ${limit} tokens. Lower it, or leave it empty.`;
  }
  const alternative = countsAnswer && newTokens ? ", or lower New tokens" : "";
  if (messages?.some(({ role }) => role === "assistant")) {
    return `This chat has outgrown the limit of ${limit} tokens. Press Clear to start a new chat${alternative}.`;
  }
  return `The ${messages ? "message" : "prompt"} doesn't fit the limit of ${limit} tokens. Shorten it${alternative}.`;
}
