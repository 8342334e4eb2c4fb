// Runs the Vercel AI SDK's loop of call, result and answer, and prints what happened as JSON.
import { anthropic } from "@ai-sdk/anthropic";
import { openai } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [provider, mode] = process.argv.slice(2);
const cities = [];
const options = {
  model: { openai, anthropic }[provider](process.env.MODEL),
  prompt: "What is the weather in Paris?",
  stopWhen: stepCountIs(5),
  onError: ({ error }) => {
    console.error(error);
    process.exit(1);
  },
  tools: {
    get_weather: tool({
      description: "Gets the current weather in a city.",
      inputSchema: z.object({ city: z.string() }),
      execute: async ({ city }) => {
        cities.push(city);
        return "Sunny, 23 degrees.";
      },
    }),
  },
};
const result = await (mode === "streamed" ? streamText : generateText)(options);
const answer = await result.text;
console.log(JSON.stringify({ cities, answer }));
