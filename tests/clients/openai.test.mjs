// OpenAI's JavaScript client, told only the base URL, which it reads from OPENAI_BASE_URL.
import assert from "node:assert/strict";
import { test } from "node:test";
import OpenAI, { toFile } from "openai";
import { zodFunction, zodResponseFormat } from "openai/helpers/zod";
import { z } from "zod";

const client = new OpenAI({ apiKey: "unused", maxRetries: 0 });
const capital = { model: "text", temperature: 0, messages: [{ role: "user", content: "What is the capital of France?" }] };

test("the stream helper ends with the whole answer", async () => {
  const whole = await client.chat.completions.create(capital);
  const final = await client.chat.completions.stream({ ...capital, stream_options: { include_usage: true } }).finalChatCompletion();
  assert.match(whole.choices[0].message.content, /Paris/);
  assert.equal(final.choices[0].message.content, whole.choices[0].message.content);
  assert.equal(final.usage.total_tokens, whole.usage.total_tokens);
});

test("parse gives the object", async () => {
  const response_format = zodResponseFormat(z.object({ capital: z.enum(["Paris", "Rome"]) }), "answer");
  const reply = await client.chat.completions.parse({ ...capital, response_format });
  assert.deepEqual(reply.choices[0].message.parsed, { capital: "Paris" });
});

test("a streamed tool call is parsed, and can be sent back", async () => {
  const tools = [zodFunction({ name: "look_up", parameters: z.object({ country: z.enum(["France"]) }) })];
  const request = { ...capital, model: "tools", tools };
  const tool_choice = { type: "function", function: { name: "look_up" } };
  const message = await client.chat.completions.stream({ ...request, tool_choice }).finalMessage();
  assert.deepEqual(message.tool_calls[0].function.parsed_arguments, { country: "France" });
  const messages = [...capital.messages, message, { role: "tool", tool_call_id: message.tool_calls[0].id, content: "Paris" }];
  assert.ok((await client.chat.completions.create({ ...request, messages, max_tokens: 4 })).choices[0].message.content);
});

test("speech comes back as a streamed transcript", async () => {
  const speech = await client.audio.speech.create({ model: "voice", voice: "alloy", input: "It is a fine morning for a walk." });
  const file = await toFile(await speech.arrayBuffer(), "blob");
  let text = "";
  for await (const event of await client.audio.transcriptions.create({ model: "whisper", file, stream: true })) {
    text += event.delta ?? "";
  }
  assert.match(text, /morning/i);
});

test("the stream helper joins a spoken answer", async () => {
  const aloud = { model: "chat", max_tokens: 12, modalities: ["text", "audio"], audio: { voice: "alloy", format: "pcm16" } };
  const { audio } = await client.chat.completions.stream({ ...capital, ...aloud }).finalMessage();
  assert.match(audio.transcript, /Paris/);
  assert.ok(Buffer.from(audio.data, "base64").length > 16000);
});

test("an error has its class and its code", async () => {
  const wrong = (error) => error instanceof OpenAI.NotFoundError && error.code === "model_not_found";
  await assert.rejects(client.completions.create({ model: "made-up", prompt: "Hi" }), wrong);
});
