// The page at `/`. What a model or a user wrote reaches it only as `textContent`.
const $ = id => document.getElementById(id);
let running = new AbortController(), recorder = null, words = [];

async function call(path, options = {}) {
  const key = $("key").value.trim();
  const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
  const answer = await fetch(path, { ...options, headers, signal: running.signal });
  if (answer.status === 401) $("unlock").hidden = false;
  if (!answer.ok) {
    const body = await answer.json().catch(() => null);
    throw new Error(body?.error?.message ?? `The server answered ${answer.status}.`);
  }
  $("version").textContent = answer.headers.get("X-Model-Version");
  return answer;
}

// Ends what was running, clears its result, and shows any error. `work` returns the last status.
async function attempt(status, work) {
  running.abort();
  const { signal } = running = new AbortController();
  $("player").pause();
  $("player").hidden = true;
  for (const id of ["problem", "transcript", "words"]) $(id).replaceChildren();
  words = [];
  $("status").textContent = status;
  try {
    const last = await work();
    if (!signal.aborted) $("status").textContent = last ?? "";
  } catch (error) {
    if (signal.aborted) return;
    $("status").textContent = "";
    $("problem").textContent = error.message;
  }
}

function offer(audio) {
  URL.revokeObjectURL($("player").src);
  Object.assign($("player"), { src: URL.createObjectURL(audio), hidden: false });
}

async function* events(answer) {
  const reader = answer.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done;) {
    const lines = (rest + read.value).split("\n\n");
    rest = lines.pop();
    for (const line of lines) yield JSON.parse(line.slice("data: ".length));
  }
}

function showWord({ word, start, end }) {
  const button = document.createElement("button"), times = document.createElement("small");
  times.textContent = `${start.toFixed(2)}–${end.toFixed(2)}`;
  times.dir = "ltr";
  button.append(Object.assign(document.createElement("span"), { textContent: word }), times);
  button.onclick = () => { $("player").currentTime = start; $("player").play(); };
  $("words").append(button);
  return { button, start, end };
}

const transcribe = audio => attempt("Transcribing…", async () => {
  const body = new FormData();
  body.set("file", audio, "recording");
  body.set("language", $("language").value);
  body.set("response_format", "verbose_json");
  body.set("timestamp_granularities[]", "word");
  body.set("stream", "true");
  const answer = await call("v1/audio/transcriptions", { method: "POST", body });
  offer(audio);
  for await (const event of events(answer)) {
    if (event.error) throw new Error(event.error.message);
    if (event.type === "transcript.text.delta") $("transcript").append(event.delta);
    if (event.type === "transcript.text.done") {
      words = event.words.map(showWord);
      return words.length ? "Click a word to play from there." : "No speech was heard.";
    }
  }
  throw new Error("The answer was cut short.");
});

function showRecording(isOn) {
  $("record").textContent = isOn ? "Stop" : "Record";
  $("record").ariaPressed = isOn;
}

$("record").onclick = () => recorder ? recorder.stop() : attempt("", async () => {
  if (!navigator.mediaDevices) throw new Error("A browser records only at localhost or over HTTPS.");
  // These filters are made for calls, and remove parts of words.
  const audio = { echoCancellation: false, noiseSuppression: false, autoGainControl: false };
  $("record").disabled = true;
  const microphone = await navigator.mediaDevices.getUserMedia({ audio })
    .finally(() => { $("record").disabled = false; });
  recorder = new MediaRecorder(microphone);
  recorder.ondataavailable = ({ data }) => {
    for (const track of microphone.getTracks()) track.stop();
    recorder = null;
    showRecording(false);
    transcribe(data);
  };
  recorder.start();
  showRecording(true);
  return "Recording…";
});

$("file").onchange = ({ target }) => {
  if (target.files.length) transcribe(target.files[0]);
  target.value = "";  // So that the same file can be chosen again.
};
document.ondragover = event => {
  if ($("listening").hidden) return;
  event.preventDefault();
  $("listening").classList.add("over");
};
document.ondragleave = () => $("listening").classList.remove("over");
document.ondrop = event => {
  if ($("listening").hidden) return;
  event.preventDefault();
  $("listening").classList.remove("over");
  if (event.dataTransfer.files.length) transcribe(event.dataTransfer.files[0]);
};
$("player").ontimeupdate = ({ target: { currentTime: now } }) => {
  for (const { button, start, end } of words) button.classList.toggle("now", start <= now && now < end);
};

$("speaking").onsubmit = event => {
  event.preventDefault();
  attempt("Speaking…", async () => {
    const fields = { input: $("input").value, language: $("language").value, response_format: "wav" };
    const body = JSON.stringify({ ...fields, voice: $("voice").value || "default" });
    const headers = { "Content-Type": "application/json" };
    offer(await (await call("v1/audio/speech", { method: "POST", headers, body })).blob());
    $("player").play().catch(() => {});  // A browser may want a click on the player first.
  });
};

const describe = () => attempt("", async () => {
  const [model] = (await (await call("v1/models")).json()).data;
  document.title = $("name").textContent = model.id;
  $("language").length = 1;
  $("language").append(...model.languages.map(code => new Option(code, code)));
  $("voice").replaceChildren(...model.voices.map(name => new Option(name, name)));
  $("voices").hidden = model.voices.length < 2;
  $(model.task === "speech" ? "speaking" : "listening").hidden = false;
  $("unlock").hidden = true;
  document.querySelector("main").hidden = false;
});
$("unlock").onsubmit = event => { event.preventDefault(); describe(); };
await describe();
if (!$("unlock").hidden) $("problem").textContent = "";  // No key has been tried yet.
