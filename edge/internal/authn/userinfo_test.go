package authn

import (
	"strings"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"

	"github.com/metarelay/metarelay/pkg/protocol"
)

func TestUserInfoLastsWhileTheApiserverSeesTheSameIdentity(t *testing.T) {
	inBubble(t, func(f *fixture) {
		credential := Credential{Token: "opaque"}
		review := func(identity string) *Principal {
			return f.review(credential, &protocol.Verdict{User: "ann", Identity: []byte(identity), Followed: true})
		}
		expect := func(p *Principal, groups string, whole bool) {
			t.Helper()
			if info, is := f.UserInfo(credential, p); info.Username != "ann" || strings.Join(info.Groups, " ") != groups || is != whole {
				t.Errorf("got %v, %v; want the groups %s, %v", info, is, groups, whole)
			}
		}
		p := review("first")
		f.Remember(credential, p, &authenticationv1.UserInfo{Username: "bob", Groups: []string{"others"}})
		f.Remember(credential, p, &authenticationv1.UserInfo{Username: "ann", Groups: []string{strings.Repeat("g", maxUserInfo)}})
		expect(p, "system:authenticated", false)
		f.Remember(credential, p, &authenticationv1.UserInfo{Username: "ann", Groups: []string{"staff"}})
		f.restart()
		expect(review("first"), "staff", true)
		expect(review("second"), "system:authenticated", false)
	})
}
