// Over HTTP/1.1 a browser opens six connections to a server, and silently holds back any further request.
// Streams queue here instead, so that waiting isn't timed as the server's, and the listing still gets through.

const isMultiplexed = /^h[23]/.test(performance.getEntriesByType("navigation")[0]?.nextHopProtocol ?? "");
let free = isMultiplexed ? 64 : 5;
const waiting = [];

export async function withConnection(work) {
  if (free > 0) free -= 1;
  else await new Promise((resolve) => waiting.push(resolve));
  try {
    return await work();
  } finally {
    if (waiting.length > 0) waiting.shift()();
    else free += 1;
  }
}
