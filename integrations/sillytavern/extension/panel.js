// The memoryd drawer in the Extensions panel. Chat content is inserted as text, never as HTML.

const DRAWER_HTML = `
<div id="memoryd" class="inline-drawer">
    <div class="inline-drawer-toggle inline-drawer-header">
        <b>memoryd</b>
        <div class="inline-drawer-icon fa-solid fa-circle-chevron-down down"></div>
    </div>
    <div class="inline-drawer-content">
        <p id="memoryd_status" role="status"></p>
        <label class="checkbox_label">
            <input id="memoryd_inject" type="checkbox"><span>Add memories to prompts</span>
        </label>
        <label class="checkbox_label">
            <input id="memoryd_fresh" type="checkbox"><span>Start fresh: give this chat a memory of its own</span>
        </label>
        <label class="checkbox_label">
            <input id="memoryd_own_memory" type="checkbox"><span>This character brings its memory into groups</span>
        </label>
        <label class="checkbox_label">
            <input id="memoryd_shared" type="checkbox"><span>Share my real facts with my other characters</span>
        </label>
        <p id="memoryd_summary"></p>
        <ul id="memoryd_injected"></ul>
        <details hidden><summary>Left out for lack of room</summary><ul id="memoryd_left_out"></ul></details>
    </div>
</div>`;

const SPACE_SWITCHES = ['fresh', 'shared'];

const getElement = name => document.getElementById(`memoryd_${name}`);

function createElement(tag, ...children) {
    const element = document.createElement(tag);
    element.append(...children);
    return element;
}

export class Panel {
    #lastError = null;
    #spaceInfo = null;
    #card;

    constructor(inject, { onInject, onOwnMemory, onFresh, onShared }) {
        document.getElementById('extensions_settings2').insertAdjacentHTML('beforeend', DRAWER_HTML);
        getElement('inject').checked = inject;
        getElement('inject').addEventListener('change', event => onInject(event.target.checked));
        getElement('own_memory').addEventListener('change', event => onOwnMemory(this.#card, event.target.checked));
        for (const [name, onChange] of Object.entries({ fresh: onFresh, shared: onShared })) {
            getElement(name).addEventListener('change', event => {
                event.target.disabled = true;
                onChange(event.target.checked);
            });
        }
    }

    showSpace(spaceInfo) {
        if (spaceInfo) this.#lastError = null;
        this.#spaceInfo = spaceInfo;
        const branch = spaceInfo?.parent && !spaceInfo.fresh ? `, branched from ${spaceInfo.parent}` : '';
        this.#showStatus(spaceInfo ? `Space: ${spaceInfo.space}${branch}` : 'Open a chat to see its memory.', false);
    }

    /** Shows the switch of the character `card`, which is undefined outside a one-to-one chat. */
    showOwnMemory(card, isEnabled) {
        this.#card = card;
        getElement('own_memory').checked = isEnabled;
        getElement('own_memory').disabled = !card;
    }

    /** Shows `message` as the status, and as a toast unless it repeats the previous error. */
    showError(message) {
        if (message !== this.#lastError) {
            toastr.warning(message, 'Chatting without memory', { escapeHtml: true });
        }
        this.#lastError = message;
        this.#showStatus(message, true);
    }

    showInjected(injected, leftOut = []) {
        const tokens = injected?.reduce((sum, item) => sum + item.tokens, 0);
        const countLabel = injected?.length === 1 ? '1 memory' : `${injected?.length} memories`;
        getElement('summary').textContent = !injected ? ''
            : injected.length ? `The last prompt got ${countLabel}, about ${tokens} tokens:`
                : 'Nothing was relevant to the last prompt.';
        const createItem = item => createElement(
            'li',
            createElement('div', item.text.replaceAll('&lt;', '<')),
            createElement('small', `${item.kind} ${item.id} · ${item.reason} · ${item.tokens} tokens`),
        );
        getElement('injected').replaceChildren(...(injected ?? []).map(createItem));
        getElement('left_out').replaceChildren(...leftOut.map(createItem));
        getElement('left_out').parentElement.hidden = !leftOut.length;
    }

    #showStatus(text, isError) {
        getElement('status').textContent = text;
        getElement('status').classList.toggle('memoryd_problem', isError);
        for (const name of SPACE_SWITCHES) {
            getElement(name).checked = Boolean(this.#spaceInfo?.[name]);
            getElement(name).disabled = isError || !this.#spaceInfo;
        }
    }
}
