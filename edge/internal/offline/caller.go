package offline

import authenticationv1 "k8s.io/api/authentication/v1"

// Caller is who somebody is by these rules, and all that they may read.
type Caller struct {
	// User is empty for an anonymous caller. Unless Whole, it may lack groups, a UID and extras.
	User   authenticationv1.UserInfo
	Whole  bool
	Rights []Right
	// IssuerPaths are those of the token issuer's documents that they may get.
	IssuerPaths []string
}
