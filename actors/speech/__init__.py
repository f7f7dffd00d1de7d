"""The SpeechQueue and the AudioOutput, which turn text into paced audio."""
