// Forwards the extension's requests to memoryd, so that the daemon stays on loopback and the token on the server.
// The token can access every account's spaces, so the account comes from SillyTavern's session and the space
// from the daemon's response. Neither is taken from the browser.

import { readFile } from 'node:fs/promises';

const CONNECTION_FILE = new URL('connection.json', import.meta.url);
const MOVE_TIMEOUT_SECONDS = 60;

export const info = {
    id: 'memoryd',
    name: 'memoryd',
    description: 'Connects the memoryd extension to the memoryd daemon.',
};

async function readConnection() {
    try {
        return JSON.parse(await readFile(CONNECTION_FILE, 'utf8'));
    } catch (error) {
        const cause = error.code ?? 'not JSON';
        throw new Error(`Cannot read plugins/memoryd/connection.json (${cause}). Run "memoryd connect sillytavern".`);
    }
}

/** Returns a function that posts JSON to the daemon. All its calls share one deadline, `timeoutSeconds` from now. */
function createDaemonClient({ url, token }, timeoutSeconds) {
    const signal = AbortSignal.timeout(timeoutSeconds * 1000);
    const headers = { 'Authorization': `Bearer ${token}`, 'Content-Type': 'application/json' };
    return async (path, body) => {
        let response, responseBody;
        try {
            response = await fetch(url + path, { method: 'POST', headers, body: JSON.stringify(body), signal });
            responseBody = await response.json();
        } catch {
            throw new Error(signal.aborted
                ? `memoryd did not answer within ${timeoutSeconds} s.`
                : `memoryd does not answer at ${url}. Start it with "memoryd run".`);
        }
        if (response.status === 401) throw new Error('The token was revoked. Run "memoryd connect sillytavern".');
        if (!response.ok) throw new Error(responseBody?.error?.message ?? `memoryd answered ${response.status}.`);
        return responseBody;
    };
}

function createHandler(action, timeoutSeconds) {
    return async (request, response) => {
        try {
            const connection = await readConnection();
            const { card, group, chat } = request.body;
            const { handle } = request.user.profile;
            const chatRef = { source: connection.source, handle, card, group, chat };
            const post = createDaemonClient(connection, timeoutSeconds ?? connection.timeout_seconds);
            response.json(await action(post, chatRef, request.body));
        } catch (error) {
            response.status(502).json({ problem: error.message });
        }
    };
}

const syncChat = (post, chatRef) => post('/v1/sources/sillytavern/sync', chatRef);

const setFresh = (post, chatRef, { fresh }) => post('/v1/sources/sillytavern/fresh', { ...chatRef, fresh });

const setShared = (post, chatRef, { shared }) => post('/v1/sources/sillytavern/share', { ...chatRef, shared });

async function fetchMemory(post, chatRef, { messages, budget_tokens, char, user, preview, speaker_card }) {
    const spaceInfo = await syncChat(post, { ...chatRef, speaker_card });
    const { stable_block, turn_block, injected, left_out } = await post('/v1/context', {
        messages, budget_tokens, char, user, preview, char_space: spaceInfo.char_space,
        space: spaceInfo.space, chat: spaceInfo.chat, blocks_only: true, route: 'sillytavern',
    });
    return { ...spaceInfo, stable_block, turn_block, injected, left_out };
}

export async function init(router) {
    router.post('/place', createHandler(syncChat));
    router.post('/fresh', createHandler(setFresh, MOVE_TIMEOUT_SECONDS));
    router.post('/share', createHandler(setShared, MOVE_TIMEOUT_SECONDS));
    router.post('/recall', createHandler(fetchMemory));
}
