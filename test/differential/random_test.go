package differential

import "math/rand/v2"

func oneOf[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }

// someOf picks between one and most different choices.
func someOf[T any](random *rand.Rand, most int, choices ...T) []T {
	return exactly(random, 1+random.IntN(min(most, len(choices))), choices...)
}

// exactly picks count different choices.
func exactly[T any](random *rand.Rand, count int, choices ...T) []T {
	var picked []T
	for _, i := range random.Perm(len(choices))[:count] {
		picked = append(picked, choices[i])
	}
	return picked
}

func chance(random *rand.Rand, percent int) bool { return random.IntN(100) < percent }
