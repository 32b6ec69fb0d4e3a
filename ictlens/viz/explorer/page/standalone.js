// The explorer as a page of its own, on a WebSocket.

import { mount } from "./explorer.js";

const GONE =
  "The explorer's server does not answer, or this address lacks its key. " +
  "Reload the page, or run “ictlens explore” and open the whole address that it prints.";

// It never connects again by itself, since another program may have taken the port by then.
const socket = new WebSocket(`ws://${location.host}/socket?token=${encodeURIComponent(location.hash.slice(1))}`);
const send = (message) => socket.readyState === WebSocket.OPEN && socket.send(JSON.stringify(message));
const link = mount(document.body, send, GONE);
socket.onopen = () => link.open();
socket.onmessage = ({ data }) => link.receive(JSON.parse(data));
socket.onclose = () => link.dropped();
addEventListener("hashchange", () => location.reload());
