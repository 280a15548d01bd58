// Requests the relevant memories from memoryd before each reply and injects them into the prompt.
// The extension does not record messages: the daemon reads them from the chat files.

import { Panel } from './panel.js';

const IN_PROMPT = 0, IN_CHAT = 1;
const MEMORY_SHARE = 0.25; // fraction of the context window
const CHARACTERS_PER_TOKEN = 3;
const REQUEST_TIMEOUT_MS = 65_000; // longer than the plugin's timeout; covers a lost connection

const getContext = () => SillyTavern.getContext();
const settings = getContext().extensionSettings.memoryd ??= { inject: true };
settings.ownMemoryCards ??= []; // the characters who bring their own chats' memory into groups

const panel = new Panel(settings.inject, {
    onInject(inject) {
        settings.inject = inject;
        getContext().saveSettingsDebounced();
    },
    onOwnMemory(card, isEnabled) {
        const otherCards = settings.ownMemoryCards.filter(other => other !== card);
        settings.ownMemoryCards = isEnabled ? [...otherCards, card] : otherCards;
        getContext().saveSettingsDebounced();
    },
    onFresh: fresh => updateSpace('fresh', { fresh }),
    onShared: shared => updateSpace('share', { shared }),
});

/** Returns the identifiers of the current chat, or null on the welcome screen and in a temporary chat. */
function getCurrentChat() {
    const { characters, characterId, groupId, getCurrentChatId } = getContext();
    const chat = getCurrentChatId();
    if (!chat) return null;
    return groupId ? { group: String(groupId), chat } : { card: characters[characterId].avatar, chat };
}

/** Returns the names of the current group's unmuted members. If all are muted, the user picks speakers by hand. */
function getPresentMembers() {
    const { characters, groups, groupId } = getContext();
    const { members, disabled_members: muted = [] } = groups.find(group => group.id == groupId);
    const unmuted = members.filter(card => !muted.includes(card));
    const presentCards = unmuted.length ? unmuted : members;
    return characters.filter(character => presentCards.includes(character.avatar)).map(character => character.name);
}

/** Records on a new group message who witnessed it. SillyTavern saves the field in the chat file. */
function recordAudience(index) {
    const { chat, groupId } = getContext();
    if (groupId && chat[index]) chat[index].memoryd_audience ??= getPresentMembers();
}

/** Gives a renamed member the audiences of its old name, which is taken to be its old card's file name. */
function renameInAudiences(messages, oldCard, newCard) {
    const newName = messages.find(message => message.original_avatar === newCard)?.name;
    const oldName = oldCard.replace(/\.png$/, '');
    for (const message of newName ? messages : []) {
        message.memoryd_audience &&= message.memoryd_audience.map(name => name === oldName ? newName : name);
    }
}

/** Returns the card of the group member who speaks next, if it brings its own chats' memory. */
function getSpeakerCard() {
    const { characters, characterId, groupId } = getContext();
    const card = characters[characterId]?.avatar;
    return groupId && settings.ownMemoryCards.includes(card) ? card : undefined;
}

async function callPlugin(action, body) {
    const response = await fetch(`/api/plugins/memoryd/${action}`, {
        method: 'POST',
        headers: getContext().getRequestHeaders(),
        body: JSON.stringify(body),
        signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS),
    });
    if (response.ok) return response.json();
    if (response.status === 502) throw new Error((await response.json()).problem);
    throw new Error(response.status === 404
        ? 'The server plugin is not loaded. Set "enableServerPlugins: true" in config.yaml and restart SillyTavern.'
        : `SillyTavern answered ${response.status}. Reload the page.`);
}

async function updateSpace(action, extraFields) {
    const currentChat = getCurrentChat();
    if (!currentChat) return panel.showSpace(null);
    const isStillCurrent = () => JSON.stringify(getCurrentChat()) === JSON.stringify(currentChat);
    try {
        const spaceInfo = await callPlugin(action, { ...currentChat, ...extraFields });
        if (isStillCurrent()) panel.showSpace(spaceInfo);
    } catch (error) {
        if (isStillCurrent()) panel.showError(error.message);
    }
}

/** Returns the last messages of `chat` that fit `contextSize`. An estimate: SillyTavern truncates the chat later. */
function getVisibleMessages(chat, contextSize) {
    const { chat: fullChat, chatMetadata } = getContext();
    const previouslyTruncated = fullChat.slice(0, chatMetadata.lastInContextMessageId ?? 0)
        .filter(message => !message.is_system);
    let remainingChars = contextSize * (1 - MEMORY_SHARE) * CHARACTERS_PER_TOKEN;
    let start = Math.max(0, chat.length - 2);
    for (const message of chat.slice(start)) remainingChars -= message.mes.length;
    while (start > previouslyTruncated.length && (remainingChars -= chat[start - 1].mes.length) >= 0) start--;
    return chat.slice(start).map(message => ({
        role: message.is_user ? 'user' : 'assistant',
        name: message.name,
        content: message.mes,
    }));
}

function setBlocks(stable = '', turn = '') {
    // Without escaping, SillyTavern would expand a {{macro}} in recalled text.
    const escapeMacros = text => text.replace(/\{(?=\{)/g, '{ ');
    getContext().setExtensionPrompt('memoryd_stable', escapeMacros(stable), IN_PROMPT, 0);
    // The turn block goes just before the last message, so that the cached prompt prefix stays valid.
    getContext().setExtensionPrompt('memoryd_turn', escapeMacros(turn), IN_CHAT, 1);
}

globalThis.memorydRecall = async (chat, contextSize, _abort, type) => {
    setBlocks();
    const currentChat = getCurrentChat();
    if (!currentChat || !settings.inject) return panel.showInjected(null);
    try {
        const recalled = await callPlugin('recall', {
            ...currentChat,
            messages: getVisibleMessages(chat, contextSize),
            budget_tokens: Math.max(1, Math.floor(contextSize * MEMORY_SHARE)),
            char: getContext().name2,
            speaker_card: getSpeakerCard(),
            user: getContext().name1,
            preview: type === 'quiet',
        });
        setBlocks(recalled.stable_block, recalled.turn_block);
        panel.showSpace(recalled);
        if (type !== 'quiet') panel.showInjected(recalled.injected, recalled.left_out);
    } catch (error) {
        panel.showInjected(null);
        panel.showError(error.message);
    }
};

function onChatChanged() {
    setBlocks();
    panel.showInjected(null);
    const card = getCurrentChat()?.card;
    panel.showOwnMemory(card, settings.ownMemoryCards.includes(card));
    updateSpace('place'); // not awaited: opening a chat never waits for memory
}

const { eventSource, eventTypes } = getContext();
eventSource.on(eventTypes.CHAT_CHANGED, onChatChanged);
eventSource.on(eventTypes.MESSAGE_SENT, recordAudience);
eventSource.on(eventTypes.MESSAGE_RECEIVED, recordAudience);
eventSource.on(eventTypes.CHARACTER_RENAMED_IN_PAST_CHAT, renameInAudiences);
onChatChanged();
