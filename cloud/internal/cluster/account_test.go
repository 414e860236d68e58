package cluster

import (
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/fake"
	k8stesting "k8s.io/client-go/testing"
	"k8s.io/client-go/transport"
)

func TestAccountsTokenIsRenewedInTimeAndOutlastsAFailure(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client, asked, failure := fake.NewClientset(), 0, errors.New("down")
		client.PrependReactor("create", "serviceaccounts", func(k8stesting.Action) (bool, runtime.Object, error) {
			asked++
			// The apiserver may give less than was asked for.
			answer := &authenticationv1.TokenRequest{Spec: authenticationv1.TokenRequestSpec{ExpirationSeconds: new(int64(600))}}
			answer.Status.Token = fmt.Sprint("token-", asked)
			return true, answer, failure
		})
		source := transport.NewCachedTokenSource(&accountTokens{accounts: client.CoreV1().ServiceAccounts("n"), account: "n/a", name: "a"})
		expect := func(after time.Duration, want string, calls int) {
			t.Helper()
			time.Sleep(after)
			if token, err := source.Token(); err != nil || token.AccessToken != want || asked != calls {
				t.Fatalf("got %v, %v after %d calls; want %s after %d", token, err, asked, want, calls)
			}
		}
		if _, err := source.Token(); !errors.As(err, new(*AccountError)) {
			t.Fatalf("without a first token: %v", err)
		}
		failure = nil
		expect(0, "token-2", 2)
		expect(4*time.Minute, "token-2", 2)
		failure = errors.New("down")
		expect(2*time.Minute, "token-2", 3)
		expect(time.Second, "token-2", 3)
		failure = nil
		expect(accountRetry, "token-4", 4)
	})
}
