// The page's side of the session. Each part of the view comes with the controls that it was made for, and `part` gives
// it out only while the controls on screen are those. So nothing that is drawn can be out of date.

import { same } from "./dom.js";

const PATIENCE = 5; // seconds without a word from Python, while something is awaited
const PIECE = 2 ** 20; // characters of an upload in one message

export class Link {
  about = null;
  controls = {};
  refused = null;
  seconds = null; // from the last change until all was done
  #parts = {};
  #confirmed = {};
  #pending = []; // changes that Python has not yet taken
  #page = Math.random().toString(36).slice(2);
  #serial = 0;
  #silence = 0;
  #since = null;
  #send;
  #redraw;
  #watchdog = setInterval(() => this.#tick(), 1000);

  constructor(send, redraw) {
    [this.#send, this.#redraw] = [send, redraw];
  }

  open() {
    this.#post({ hello: true });
  }

  close() {
    clearInterval(this.#watchdog);
  }

  get lost() {
    return this.#silence >= PATIENCE;
  }

  /** The connection is known to be gone. */
  dropped() {
    this.#silence = PATIENCE;
    this.#redraw();
  }

  part(name) {
    const part = this.#parts[name];
    const belongs = part && Object.entries(part.for).every(([control, value]) => same(value, this.controls[control]));
    return belongs ? part : null;
  }

  value(name) {
    return this.part(name)?.value ?? null;
  }

  /** `working`, `done` or `failed`, for one part. */
  stateOf(name) {
    const state = this.part(name)?.state ?? "working";
    return state === "working" && this.lost ? "failed" : state;
  }

  /** The first part that is still awaited. */
  get awaited() {
    return this.about?.parts.find((name) => (this.part(name)?.state ?? "working") === "working");
  }

  get waiting() {
    return !this.about || this.#pending.length > 0 || this.awaited !== undefined;
  }

  get uploading() {
    return this.#pending.some(({ change }) => change.photo === null);
  }

  set(change, more = {}) {
    if ("photo" in change) {
      change = { box: null, ...change };
      this.#pending = this.#pending.filter((each) => each.change.photo !== null); // it wins over an upload
    }
    this.#begin(change).serial = this.#post({ change, ...more });
  }

  async upload(file) {
    const entry = this.#begin({ photo: null, box: null });
    try {
      const limit = this.about.max_upload;
      if (file.size > limit) throw new Error(`it is over the limit of ${limit / 2 ** 20} MB`);
      const text = await base64(file);
      for (let at = 0; at === 0 || at < text.length; at += PIECE) {
        const upload = { name: file.name, size: file.size, start: (at / 4) * 3, data: text.slice(at, at + PIECE) };
        entry.serial = this.#post({ upload, choose: this.#pending.includes(entry) });
      }
    } catch (error) {
      this.#pending = this.#pending.filter((each) => each !== entry);
      this.refused = `${file.name} cannot be uploaded: ${error.message}`;
      this.#settle();
    }
  }

  receive({ about, controls, parts, taken, refused }) {
    const recovered = this.lost;
    this.#silence = 0;
    if (recovered) this.#catchUp();
    this.about = about ?? this.about;
    this.#confirmed = controls ?? this.#confirmed;
    Object.assign(this.#parts, parts);
    if (taken?.[0] === this.#page) {
      // A change is settled by the answer to it. If a later message is answered first, it was lost on its way.
      if (this.#pending.some(({ serial }) => serial < taken[1])) this.#catchUp();
      this.#pending = this.#pending.filter(({ serial }) => serial !== taken[1]);
      this.refused = refused ?? this.refused;
    }
    this.#settle();
  }

  /** Messages may have gone missing in both directions. */
  #catchUp() {
    const changes = this.#pending.map(({ change }) => change).filter(({ photo }) => photo !== null);
    const serial = this.#post({ hello: true, change: Object.assign({}, ...changes) });
    for (const entry of this.#pending) entry.serial = serial;
  }

  #begin(change) {
    const entry = { change, serial: Infinity };
    this.#pending.push(entry);
    [this.refused, this.seconds, this.#since] = [null, null, performance.now()];
    this.#settle();
    return entry;
  }

  #settle() {
    this.controls = Object.assign({}, this.#confirmed, ...this.#pending.map(({ change }) => change));
    if (this.waiting) this.seconds = null;
    else if (this.#since !== null) [this.seconds, this.#since] = [(performance.now() - this.#since) / 1000, null];
    this.#redraw();
  }

  #post(message) {
    try {
      this.#send({ ...message, page: this.#page, serial: ++this.#serial });
    } catch {
      this.dropped();
    }
    return this.#serial;
  }

  #tick() {
    if (!this.waiting && !this.lost) return;
    if (++this.#silence > 1) this.#post({});
    if (this.lost) this.#redraw();
  }
}

function base64(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.split(";base64,")[1] ?? "");
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}
